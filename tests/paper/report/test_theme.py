import pandas as pd

from loratwin.core.theme import new_figure, save_figure


def save(path, note="Simulated."):
    figure, (axes,) = new_figure(height_in=1.5)
    axes.plot([0, 1], [0, 2])
    save_figure(figure, pd.DataFrame({"slots": [0, 1], "step_ms": [0, 2 / 3]}), path, note)
    return figure


def test_same_figure_gives_the_same_bytes_whatever_the_date(tmp_path, monkeypatch):
    for folder, epoch in (("first", "1"), ("second", "1000000000")):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", epoch)
        save(tmp_path / folder / "fig.pdf")
    for name in ("fig.pdf", "fig.png", "fig.csv"):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()
    assert (tmp_path / "first" / "fig.csv").read_text() == "slots,step_ms\n0,0\n1,0.666667\n"


def test_long_provenance_stays_inside_the_figure_and_below_the_axes(tmp_path):
    figure = save(tmp_path / "fig.pdf", "Measured on an NVIDIA H100 for $1 or $2. " * 12)
    figure.set_dpi(200)  # as it was saved
    figure.draw_without_rendering()
    note = figure.texts[0].get_window_extent()
    assert note.x1 <= figure.bbox.x1
    assert 0 <= note.y0 < note.y1 <= figure.axes[0].get_tightbbox().y0
