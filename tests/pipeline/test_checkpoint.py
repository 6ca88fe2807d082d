import pytest

import treecensus
from testkit.imagery import DEFAULT_TRANSFORM, shift_transform, write_scene
from testkit.results import assert_same_crowns, run_dead_trees
from treecensus.io.store import Store


class PreemptedError(BaseException):
    pass


def test_preempted_step_resumes_from_checkpointed_parts(landscape, tmp_path, monkeypatch):
    for index in range(3):
        transform = shift_transform(DEFAULT_TRANSFORM, index * 20_000, 0)
        write_scene(tmp_path / f"in/{index}.tif", landscape.bands[:, :, index * 50 :], transform)
    expected_status = run_dead_trees(tmp_path / "in", tmp_path / "undisturbed")
    original_upload, uploaded_parts = Store.upload, []

    def upload_with_preemption(store, source, path):
        if "energy" in path:
            uploaded_parts.append(source.stem[-1])
            if uploaded_parts == ["1", "2", "3"]:
                raise PreemptedError
        original_upload(store, source, path)

    monkeypatch.setattr(Store, "upload", upload_with_preemption)
    monkeypatch.setattr("treecensus.pipeline.checkpoint.INTERVAL_S", 0)
    with pytest.raises(PreemptedError):
        run_dead_trees(tmp_path / "in", tmp_path)
    assert treecensus.status(tmp_path / "store", "run").tiles["N37W119"].steps["infer"] == "pending"
    next((tmp_path / "store").rglob("energy-001*")).unlink()
    resumed_status = run_dead_trees(tmp_path / "in", tmp_path)
    assert uploaded_parts[3:] == ["1", "3"]
    assert resumed_status.totals == expected_status.totals
    assert_same_crowns(expected_status, resumed_status)
