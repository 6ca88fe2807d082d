variable "name" {
  description = "The cluster name, and the name prefix of all other resources."
  type        = string
  default     = "treecensus"
}

variable "region" {
  description = "The AWS region. Use the region that hosts the imagery: us-west-2 for NAIP."
  type        = string
  default     = "us-west-2"
}

variable "image_repository" {
  description = "The container image repository, without the -cpu or -gpu suffix."
  type        = string
}

variable "admin_cidrs" {
  description = "CIDR blocks allowed to access the Kubernetes API, including the host that applies this module."
  type        = list(string)
  validation {
    condition     = length(var.admin_cidrs) > 0 && alltrue([for cidr in var.admin_cidrs : can(cidrhost(cidr, 0)) && !endswith(cidr, "/0")])
    error_message = "admin_cidrs must contain at least one CIDR block; each must be valid, with a prefix length above 0."
  }
}

variable "imagery_buckets" {
  description = "Other buckets that workers may read, such as naip-analytic, which is Requester Pays."
  type        = list(string)
  default     = []
}

variable "kubernetes_version" {
  description = "The EKS Kubernetes version. It also sets the cluster autoscaler's image tag."
  type        = string
  default     = "1.35"
}

variable "cpu_pool" {
  description = "Spot instances for mosaics and postprocessing. All instance_types must be the same size."
  type        = object({ instance_types = list(string), max_nodes = number })
  default     = { instance_types = ["m6i.4xlarge", "m6a.4xlarge", "m7i.4xlarge", "m7a.4xlarge"], max_nodes = 16 }
}

variable "gpu_pool" {
  description = "Spot instances with one GPU each, for inference and training. All instance_types must be the same size."
  type        = object({ instance_types = list(string), max_nodes = number })
  default     = { instance_types = ["g6.4xlarge", "g5.4xlarge"], max_nodes = 4 }
}

variable "database_class" {
  description = "The RDS instance class of PostgreSQL."
  type        = string
  default     = "db.t4g.medium"
}

variable "chart_values" {
  description = "YAML that overrides any value of the treecensus chart."
  type        = string
  default     = ""
}
