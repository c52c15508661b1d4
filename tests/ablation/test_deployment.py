import threading

import pytest

import detlab


@pytest.mark.slow
def test_a_users_board_decides_the_recommendation(small, tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr("detlab.deploy.targets.TARGETS", {})
    lock = threading.Lock()  # like a connection to a board, it cannot be sent to a worker

    @detlab.register_target("board")
    def time_on_board(path):
        with lock:
            return 1.0 if b"Relu" in path.read_bytes() else 3.0

    result = detlab.ablate(acts=["silu", "relu"], seeds=2, jobs=2, margin=0.9, target="board", out=tmp_path, **small)
    (there,) = result.targets
    assert [cost.latency_ms for cost in there.costs.values()] == [3, 1]
    assert result.recommendation.arm == "relu"
    assert "3.0× faster. This is on board in fp32." in result.recommendation.reason
    assert detlab.val(tmp_path / "runs/relu/seed1/model.onnx", small["data"]).mAP == there.arms[1].runs[1].AP
    assert "3.00×" in result.report.read_text()
    assert detlab.ablate(out=tmp_path).targets[0].costs == there.costs
