locals {
  # Maps each IAM role to the service principal that may assume it.
  roles = {
    cluster    = "eks.amazonaws.com"
    node       = "ec2.amazonaws.com"
    worker     = "pods.eks.amazonaws.com"
    autoscaler = "pods.eks.amazonaws.com"
  }
  managed_policies = {
    AmazonEKSClusterPolicy             = "cluster"
    AmazonEKSWorkerNodePolicy          = "node"
    AmazonEKS_CNI_Policy               = "node"
    AmazonEC2ContainerRegistryPullOnly = "node"
  }
  readable_buckets = concat([aws_s3_bucket.store.arn], [for name in var.imagery_buckets : "arn:aws:s3:::${name}"])
}

resource "aws_iam_role" "this" {
  for_each = local.roles
  name     = "${var.name}-${each.key}"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Principal = { Service = each.value }, Action = ["sts:AssumeRole", "sts:TagSession"] }]
  })
}

resource "aws_iam_role_policy_attachment" "managed" {
  for_each   = local.managed_policies
  role       = aws_iam_role.this[each.value].name
  policy_arn = "arn:aws:iam::aws:policy/${each.key}"
}

# Workers never delete objects, so s3:DeleteObject is not granted.
resource "aws_iam_role_policy" "worker" {
  role = aws_iam_role.this["worker"].name
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      { Effect = "Allow", Action = ["s3:ListBucket"], Resource = local.readable_buckets },
      { Effect = "Allow", Action = ["s3:GetObject"], Resource = [for arn in local.readable_buckets : "${arn}/*"] },
      { Effect = "Allow", Action = ["s3:PutObject", "s3:AbortMultipartUpload"], Resource = ["${aws_s3_bucket.store.arn}/*"] },
    ]
  })
}

resource "aws_iam_role_policy" "autoscaler" {
  role = aws_iam_role.this["autoscaler"].name
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      {
        Effect = "Allow"
        Action = [
          "autoscaling:Describe*", "eks:DescribeNodegroup", "ec2:DescribeImages", "ec2:DescribeInstanceTypes",
          "ec2:DescribeLaunchTemplateVersions", "ec2:GetInstanceTypesFromInstanceRequirements",
        ]
        Resource = ["*"]
      },
      {
        Effect    = "Allow"
        Action    = ["autoscaling:SetDesiredCapacity", "autoscaling:TerminateInstanceInAutoScalingGroup"]
        Resource  = ["*"]
        Condition = { StringEquals = { "aws:ResourceTag/k8s.io/cluster-autoscaler/${var.name}" = "owned" } }
      },
    ]
  })
}

resource "aws_eks_pod_identity_association" "this" {
  for_each = {
    worker     = { namespace = local.namespace, account = "treecensus-worker" }
    autoscaler = { namespace = "kube-system", account = "cluster-autoscaler" }
  }
  cluster_name    = aws_eks_cluster.this.name
  namespace       = each.value.namespace
  service_account = each.value.account
  role_arn        = aws_iam_role.this[each.key].arn
}
