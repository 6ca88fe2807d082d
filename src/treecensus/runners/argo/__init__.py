"""Argo Workflows runner: templates, pod entry points and a REST client."""
