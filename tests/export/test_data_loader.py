"""`fit` on a PyTorch `DataLoader`."""

import pytest
import torch
from sklearn import config_context
from torch.utils.data import DataLoader, TensorDataset

from perceptron_xp import MarginPerceptron

from ..cases import make_noisy_dataset


@pytest.mark.parametrize("working_memory", [1024, 0.001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_shuffling_loader_gives_the_model_of_its_first_pass(dtype, working_memory):
    X, y = map(torch.tensor, make_noisy_dataset())

    def create_loader():
        dataset = TensorDataset(X.to(dtype), y)
        generator = torch.Generator().manual_seed(0)
        return DataLoader(dataset, 7, shuffle=True, generator=generator)

    expected = MarginPerceptron().fit(
        *map(torch.cat, zip(*create_loader(), strict=True))
    )
    with config_context(working_memory=working_memory):
        model = MarginPerceptron().fit(create_loader())
    assert torch.equal(model.weights_, expected.weights_)
    assert torch.equal(model.classes_, expected.classes_)


def test_loader_of_texts_with_string_labels():
    texts = [f"this is sentence number {i} about topic{i % 2}" for i in range(60)]
    labels = [["even", "odd"][i % 2] for i in range(60)]
    loader = DataLoader(list(zip(texts, labels, strict=True)), 8)
    model, expected = (
        MarginPerceptron().fit(loader),
        MarginPerceptron().fit(texts, labels),
    )
    assert model.coef_.tolist() == expected.coef_.tolist()
    assert model.classes_.dtype == expected.classes_.dtype
