import yaml

from testkit.programs import ROOT
from treecensus.runners.argo.generate import render_templates


def test_committed_workflows_match_generator():
    committed_files = {
        file.name: file.read_text("utf-8") for file in (ROOT / "workflows").iterdir()
    }
    assert committed_files == render_templates(), "run `make workflows`"


def test_workflow_parameters_have_descriptions_and_bypass_shell():
    for text in render_templates().values():
        spec = yaml.safe_load(text)["spec"]
        assert all(parameter["description"] for parameter in spec["arguments"]["parameters"])
        for template in spec["templates"]:
            assert "script" not in template
            if "container" in template:
                assert template["container"]["command"] == ["treecensus", "pod"]
                assert template["activeDeadlineSeconds"] > 0
