"""The other parts run in the precision that the GPU chooses. These ask for one."""

import pytest

from tests.gpu.studies import REHEARSAL, SHORT, preset

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["qwen2_5_3b", "qwen2_5_1_5b"], ids=["with_lora", "in_full"])
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_run_trains_and_is_evaluated(project, precision, name):
    if REHEARSAL and precision == "fp16":
        pytest.skip("its loss is scaled only on a GPU")
    project.run(*SHORT, *preset(project, name), f"train.precision={precision}", "train.fast.vllm=false")
    (folder,) = project.folders().values()
    assert folder.provenance()["numerics"]["precision"] == precision
    assert folder.read_metrics()[-1]["grad_norm"] > 0  # fp16 may skip the first steps, to find its scale
    assert folder.record().restarts == []
    assert not any("plain path" in log for log in project.logs())
