import pytest
from paper.learn.made_up import GRID, PROFILE, made_up_general_labels, made_up_labels

from loratwin.paper.learn import general
from loratwin.paper.learn.train import train


@pytest.fixture(scope="session")
def labels():
    return made_up_labels()


@pytest.fixture(scope="session")
def trained(labels):
    return train(labels, PROFILE, GRID, folds=2)


@pytest.fixture(scope="session")
def trained_general():
    return general.train(made_up_general_labels(400, seed=0), seed=0)
