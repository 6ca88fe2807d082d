output "kubeconfig_command" {
  value = "aws eks update-kubeconfig --region ${var.region} --name ${aws_eks_cluster.this.name}"
}

output "bucket" {
  description = "Bucket for AOIs, config files and user imagery. Results are under the store/ prefix."
  value       = "s3://${aws_s3_bucket.store.id}"
}
