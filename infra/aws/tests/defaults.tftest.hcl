# Applies the whole module against mocked providers: no AWS account is required or contacted.
mock_provider "aws" {
  mock_data "aws_availability_zones" {
    defaults = { names = ["a", "b", "c", "d"] }
  }
  mock_resource "aws_iam_role" {
    defaults = { arn = "arn:aws:iam::123456789012:role/mock" }
  }
  mock_resource "aws_s3_bucket" {
    defaults = { id = "mock", arn = "arn:aws:s3:::mock" }
  }
  mock_resource "aws_launch_template" {
    defaults = { id = "lt-0123456789abcdef0", latest_version = 1 }
  }
  mock_resource "aws_eks_cluster" {
    defaults = { certificate_authority = [{ data = "bW9jaw==" }] }
  }
  mock_resource "aws_eks_node_group" {
    defaults = { resources = [{ autoscaling_groups = [{ name = "mock" }], remote_access_security_group_id = "" }] }
  }
}
mock_provider "helm" {}
mock_provider "kubernetes" {}

variables {
  image_repository = "example.org/treecensus"
  admin_cidrs      = ["192.0.2.0/24"]
  imagery_buckets  = ["imagery"]
}

run "defaults" {
  assert {
    condition = alltrue([
      for pool in [aws_eks_node_group.pool["cpu"], aws_eks_node_group.pool["gpu"]] :
      pool.capacity_type == "SPOT" && pool.scaling_config[0].min_size == 0
    ])
    error_message = "The cpu and gpu node groups must have capacity_type=SPOT and min_size=0."
  }
  assert {
    condition = alltrue([
      for name in ["cpu", "gpu"] :
      yamldecode(helm_release.treecensus.values[1])[name].tolerations[0].key == one(aws_eks_node_group.pool[name].taint).key
    ])
    error_message = "Each pool's pods must tolerate its taint."
  }
  assert {
    condition = [
      for rule in jsondecode(aws_iam_role_policy.worker.policy).Statement : rule.Resource if contains(rule.Action, "s3:PutObject")
    ] == [["arn:aws:s3:::mock/*"]]
    error_message = "Workers may write only to the store."
  }
}

run "rejects_unrestricted_admin_cidrs" {
  command = plan
  variables {
    admin_cidrs = ["0.0.0.0/0"]
  }
  expect_failures = [var.admin_cidrs]
}
