from scripts.bench import growth


def test_each_feature_is_measured(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(growth, "SHAPES", {"tiny": (160, 4, 3)})
    monkeypatch.setattr(growth, "EXPLAINED_ROWS", 2)
    monkeypatch.setattr(growth, "OPTIONS", growth.OPTIONS | {"ensemble": 2, "compile": False})
    names = [*growth.make_cases(growth.make_table(160, 4, 3), tmp_path)]
    names = [name for name in names if name not in ("ann-train", "1000-records")]  # they compile
    growth.main(names)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [name for name, seconds in rows if float(seconds) >= 0] == names
