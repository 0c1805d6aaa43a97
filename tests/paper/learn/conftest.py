import pytest
from paper.learn.made_up import GRID, PROFILE, made_up_labels

from loratwin.paper.learn.train import train


@pytest.fixture(scope="session")
def labels():
    return made_up_labels()


@pytest.fixture(scope="session")
def trained(labels):
    return train(labels, PROFILE, GRID, folds=2)
