import json


def test_profile_prints_the_dearest_calls(run):
    text = run("profile transformer --target portable --seconds 0 --top 2").stdout
    assert "Calls (the dearest 2 of" in text and "Unfused chains" in text
    assert "models.py:" in text


def test_profile_as_json(run):
    found = json.loads(run("profile models.py:net --target codegen --seconds 0 --json").stdout)
    assert sum(row["flops"] for row in found["rows"]) == 2 * 6 * 6 * 4 * 27
    assert found["seconds"] == sum(row["seconds"] for row in found["rows"])
    assert found["chains"] == []
