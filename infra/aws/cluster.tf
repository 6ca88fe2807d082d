resource "aws_eks_cluster" "this" {
  name     = var.name
  version  = var.kubernetes_version
  role_arn = aws_iam_role.this["cluster"].arn
  access_config {
    authentication_mode                         = "API"
    bootstrap_cluster_creator_admin_permissions = true
  }
  vpc_config {
    subnet_ids              = aws_subnet.private[*].id
    endpoint_private_access = true
    public_access_cidrs     = var.admin_cidrs
  }
  depends_on = [aws_iam_role_policy_attachment.managed]
}

resource "aws_eks_addon" "this" {
  for_each = {
    eks-pod-identity-agent = null
    # Without this, the chart's network policies have no effect.
    vpc-cni = jsonencode({ enableNetworkPolicy = "true" })
  }
  cluster_name                = aws_eks_cluster.this.name
  addon_name                  = each.key
  configuration_values        = each.value
  resolve_conflicts_on_create = "OVERWRITE"
}

locals {
  pools = {
    # Argo, the operators and the pods that wait for child workflows.
    system = { instance_types = ["m6i.large"], min_nodes = 2, max_nodes = 4, disk_gib = 50, taint = null, gpu = false }
    cpu    = merge(var.cpu_pool, { min_nodes = 0, disk_gib = 150, taint = "treecensus/spot", gpu = false })
    gpu    = merge(var.gpu_pool, { min_nodes = 0, disk_gib = 150, taint = "nvidia.com/gpu", gpu = true })
  }
}

resource "aws_launch_template" "pool" {
  for_each    = local.pools
  name_prefix = "${var.name}-${each.key}-"
  block_device_mappings {
    device_name = "/dev/xvda"
    ebs {
      volume_size = each.value.disk_gib
      volume_type = "gp3"
      # Every mosaic pixel is transferred through the scratch disk twice.
      throughput = each.key == "system" ? 125 : 500
      encrypted  = true
    }
  }
  # A hop limit of 1 prevents pods from obtaining the node's IAM role credentials.
  metadata_options {
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }
}

resource "aws_eks_node_group" "pool" {
  for_each        = local.pools
  cluster_name    = aws_eks_cluster.this.name
  node_group_name = each.key
  node_role_arn   = aws_iam_role.this["node"].arn
  subnet_ids      = aws_subnet.private[*].id
  instance_types  = each.value.instance_types
  capacity_type   = each.key == "system" ? "ON_DEMAND" : "SPOT"
  ami_type        = each.value.gpu ? "AL2023_x86_64_NVIDIA" : "AL2023_x86_64_STANDARD"
  labels = merge(
    { "treecensus/pool" = each.key },
    # gpu.present schedules the device plugin; accelerator makes the autoscaler wait for the plugin.
    each.value.gpu ? { "nvidia.com/gpu.present" = "true", "k8s.amazonaws.com/accelerator" = "nvidia" } : {},
  )
  launch_template {
    id      = aws_launch_template.pool[each.key].id
    version = aws_launch_template.pool[each.key].latest_version
  }
  scaling_config {
    min_size     = each.value.min_nodes
    desired_size = each.value.min_nodes
    max_size     = each.value.max_nodes
  }
  dynamic "taint" {
    for_each = compact([each.value.taint])
    content {
      key    = taint.value
      value  = "true"
      effect = "NO_SCHEDULE"
    }
  }
  lifecycle {
    ignore_changes = [scaling_config[0].desired_size]
  }
  depends_on = [aws_eks_addon.this, aws_route_table_association.private]
}

# Without this tag, the autoscaler assumes that a pool with zero nodes has no ephemeral storage.
resource "aws_autoscaling_group_tag" "scratch" {
  for_each               = local.pools
  autoscaling_group_name = aws_eks_node_group.pool[each.key].resources[0].autoscaling_groups[0].name
  tag {
    key                 = "k8s.io/cluster-autoscaler/node-template/resources/ephemeral-storage"
    value               = "${floor(each.value.disk_gib * 0.8)}Gi"
    propagate_at_launch = false
  }
}
