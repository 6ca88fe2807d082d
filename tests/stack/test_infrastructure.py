import shutil
from pathlib import Path

from testkit.programs import ROOT, check_output


def test_aws_module_passes_opentofu_validation_and_tests(tmp_path):
    for directory in ("infra", "helm"):
        shutil.copytree(
            ROOT / directory, tmp_path / directory, ignore=shutil.ignore_patterns(".terraform*")
        )
    # conda-forge installs providers under Terraform's registry path, which OpenTofu does not
    # search.
    providers = Path(shutil.which("tofu")).parents[1] / "plugins/registry.terraform.io"
    shutil.copytree(providers, tmp_path / "plugins/registry.opentofu.org")
    tofu = ("tofu", f"-chdir={tmp_path}/infra/aws")
    check_output(*tofu, "fmt", "-check", "-diff", "-recursive")
    check_output(*tofu, "init", f"-plugin-dir={tmp_path}/plugins")
    assert "is valid" in check_output(*tofu, "validate", "-no-color")
    assert "2 passed, 0 failed" in check_output(*tofu, "test", "-no-color")


def test_github_workflows_pass_actionlint():
    files = list(ROOT.glob(".github/workflows/*.yaml"))
    assert files
    check_output("actionlint", *files)
