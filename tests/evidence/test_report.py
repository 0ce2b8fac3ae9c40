"""The sentences, the saved folder and the command."""

import pandas as pd
import pytest

from sb3_hybrid_grpo import cli
from sb3_hybrid_grpo.evidence import page
from tests.evidence.heater import PI, by_hand, heater, tuned_to


def test_the_sentences_say_what_was_found():
    better, worse = (tuned_to(kp, limits={"overheat": 0}).evaluate(heater(), episodes=8, seed=800) for kp in (6.0, 0.1))
    assert "The model is better" in str(better) and "The controller won 0 of the 8" in str(better)
    assert "The model is worse" in str(worse) and "The controller won 8 of the 8" in str(worse)
    assert not better.limits_met and "The limit of 0 on overheat is broken" in str(better)
    worst = min(range(800, 808), key=lambda seed: by_hand(PI(6.0), seed)[0])
    assert f"by their seeds: {worst} (" in str(better)
    assert "no evidence" in str(tuned_to(6.0).evaluate(heater(), episodes=3))


def test_it_says_what_the_model_is_and_when_it_chatters():
    same, wild = (str(tuned_to(kp).evaluate(heater(), episodes=3)) for kp in (2.0, 200.0))
    assert "with its own constants, and no learned correction" in same and "moves action" not in same
    assert "with tuned constants" in wild and "The model moves action by" in wild


def test_the_folder_has_the_table_the_constants_and_both_episodes(tmp_path, monkeypatch):
    key, drawn, figure = "=<script>$\\x$", [], page.figure
    monkeypatch.setattr(page, "figure", lambda traces: drawn.append(traces) or figure(traces))
    report = tuned_to(6.25, limits={key: 1000}).evaluate(heater(key=key), episodes=5, seed=800)
    text = report.save(tmp_path / "new" / "folder").read_text()
    assert "<script>" not in text and "&lt;script&gt;" in text and "<td>kp</td><td>2</td><td>6.25</td>" in text
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "new/folder/episodes.csv"), report.episodes)
    assert all((tmp_path / f"new/folder/{name}.png").read_bytes().startswith(b"\x89PNG") for name in ("typical", "worst"))

    by_return = sorted(range(800, 805), key=lambda seed: by_hand(PI(6.25), seed)[0])
    for traces, seed in zip(drawn, (by_return[2], by_return[0]), strict=True):
        first = heater().reset(seed=seed)[0]
        for side, kp in (("model", 6.25), ("controller", 2)):
            assert traces[side]["observation 0"][0] == first[0] and len(traces[side]["action"]) == 20
            assert traces[side]["action"][0] == pytest.approx(min(PI(kp)(first)[0], 100))


def test_the_command(tmp_path, capsys):
    tuned_to(6.0, limits={"overheat": 50}).save(tmp_path / "model.zip")
    command = ["evaluate", str(tmp_path / "model.zip"), "--env", "tests.evidence.heater:Heater-v0", "--episodes", "2"]
    cli.main([*command, "--env-kwargs", "loss:8e-2", "--seed", "800", "--out", str(tmp_path / "out")])
    assert "is met" in capsys.readouterr().out
    assert pd.read_csv(tmp_path / "out/episodes.csv")["return"][0] == pytest.approx(by_hand(PI(6.0), 800, loss=0.08)[0])
    for words, message in (([*command, "--env-kwargs", "loss:-0.1"], "^1$"), ([*command, "--env-kwargs", "los:0"], "'los'")):
        with pytest.raises(SystemExit, match=message):
            cli.main(words)
    with pytest.raises(SystemExit, match="No such file"):
        cli.main(["evaluate", str(tmp_path / "none.zip"), "--env", "Pendulum-v1"])
