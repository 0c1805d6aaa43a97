import pandas as pd

from loratwin.paper.report.tables import save_table, to_latex, to_markdown

TABLE = pd.DataFrame({"name": ["a_b | c", "≤ 5%"], "total_tok_s": [12345.678, None]})


def test_markdown_rounds_numbers_aligns_them_and_marks_gaps():
    assert to_markdown(TABLE, "Simulated.").splitlines() == [
        "Simulated.",
        "",
        "| name | total_tok_s |",
        "| --- | ---: |",
        r"| a_b \| c | 12,346 |",
        "| ≤ 5% | – |",
    ]


def test_latex_escapes_cells_and_caption():
    latex = to_latex(TABLE, "90% & more")
    assert r"\caption{90\% \& more}" in latex
    assert r"a\_b \textbar{} c & 12,346 \\" in latex
    assert r"$\le$ 5\% & -- \\" in latex


def test_csv_keeps_every_column_while_readers_get_the_chosen_headings(tmp_path):
    save_table(TABLE, tmp_path / "table.csv", "Simulated.", {"total_tok_s": "Throughput"})
    assert list(pd.read_csv(tmp_path / "table.csv")) == ["name", "total_tok_s"]
    assert "| Throughput |\n" in (tmp_path / "table.md").read_text()
    assert "Throughput \\\\" in (tmp_path / "table.tex").read_text()
