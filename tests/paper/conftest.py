import pytest
from matplotlib.figure import Figure


@pytest.fixture
def drawn_once(monkeypatch):
    """Each figure is rendered once, small and without its layout, which takes most of the time."""
    savefig = Figure.savefig

    def quickly(figure, path, **options):
        figure.set_layout_engine("none")
        if path.suffix == ".png":
            savefig(figure, path, dpi=40)
        else:
            path.touch()

    monkeypatch.setattr(Figure, "savefig", quickly)
