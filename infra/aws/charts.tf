locals {
  namespace = "treecensus"
  chart     = "${path.module}/../../helm/treecensus"
  pod_scheduling = {
    for name in ["cpu", "gpu"] : name => {
      nodeSelector = { "treecensus/pool" = name }
      tolerations  = [{ key = local.pools[name].taint, operator = "Exists", effect = "NoSchedule" }]
    }
  }
  addons = {
    cluster-autoscaler = {
      repository = "https://kubernetes.github.io/autoscaler"
      version    = "9.59.0"
      namespace  = "kube-system"
      values = yamlencode({
        autoDiscovery = { clusterName = var.name }
        awsRegion     = var.region
        image         = { tag = "v${var.kubernetes_version}.0" }
        rbac          = { serviceAccount = { name = "cluster-autoscaler" } }
      })
    }
    nvidia-device-plugin = {
      repository = "https://nvidia.github.io/k8s-device-plugin"
      version    = "0.19.3"
      namespace  = "kube-system"
      values     = ""
    }
    argo-workflows = {
      repository = "https://argoproj.github.io/argo-helm"
      version    = "1.0.18"
      namespace  = "argo"
      values = yamlencode({
        # Clients authenticate with their own token, so they have only their Kubernetes RBAC permissions.
        server   = { authModes = ["client"] }
        workflow = { rbac = { create = false } }
        executor = { resources = { requests = { cpu = "50m", memory = "128Mi" } } }
      })
    }
    dask-kubernetes-operator = {
      repository = "https://helm.dask.org"
      version    = "2026.3.0"
      namespace  = "dask-operator"
      values     = ""
    }
  }
}

resource "helm_release" "addon" {
  for_each         = local.addons
  name             = each.key
  chart            = each.key
  repository       = each.value.repository
  version          = each.value.version
  namespace        = each.value.namespace
  create_namespace = true
  values           = [each.value.values]
  depends_on       = [aws_eks_node_group.pool, aws_eks_pod_identity_association.this]
}

resource "kubernetes_namespace_v1" "this" {
  metadata {
    name   = local.namespace
    labels = { "pod-security.kubernetes.io/enforce" = "restricted" }
  }
}

resource "kubernetes_secret_v1" "database" {
  metadata {
    name      = "treecensus-rds"
    namespace = kubernetes_namespace_v1.this.metadata[0].name
  }
  data = {
    PGHOST     = aws_db_instance.this.address
    PGPORT     = aws_db_instance.this.port
    PGUSER     = aws_db_instance.this.username
    PGPASSWORD = aws_db_instance.this.password
    PGDATABASE = aws_db_instance.this.db_name
    PGSSLMODE  = "require"
  }
}

resource "helm_release" "treecensus" {
  name      = "treecensus"
  chart     = local.chart
  namespace = kubernetes_namespace_v1.this.metadata[0].name
  values = [
    file("${local.chart}/profiles/production.yaml"),
    yamlencode(merge(local.pod_scheduling, {
      image    = { repository = var.image_repository }
      store    = { url = "s3://${aws_s3_bucket.store.id}/store", region = var.region }
      database = { secret = kubernetes_secret_v1.database.metadata[0].name }
      limits   = { gpus = var.gpu_pool.max_nodes }
      dask     = { enabled = true }
    })),
    var.chart_values,
  ]
  depends_on = [helm_release.addon]
}
