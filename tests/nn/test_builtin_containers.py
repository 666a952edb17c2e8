"""Modules in built-in lists, tuples and dicts, and PyTorch objects assigned to a module."""

import copy
import pickle

import pytest

import anygrad
from anygrad import nn

CONTAINERS = {
    "list": lambda item: [item],
    "tuple": lambda item: (item,),
    "dict": lambda item: {"key": item},
    "nested": lambda item: {"key": [0, (item,)]},
}
parametrize_containers = pytest.mark.parametrize("wrap", CONTAINERS.values(), ids=CONTAINERS)


class Distiller(nn.Module):
    def __init__(self, teacher):
        self.student = nn.BatchNorm1d(2)
        self.teacher = teacher

    def forward(self, x):
        return sum(child(x) for child in self.children())


def get_modes(model):
    return [module.training for module in model.modules()]


@parametrize_containers
@pytest.mark.parametrize(
    "duplicate", [lambda model: model, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_train_skips_a_module_assigned_in_eval_mode(wrap, duplicate):
    model = duplicate(nn.Sequential(Distiller(wrap(nn.BatchNorm1d(2).eval()))))
    assert get_modes(model.train()) == get_modes(model.eval().train()) == [True, True, True, False]
    assert sum(key.endswith("running_mean") for key in model.state_dict()) == 2


@pytest.mark.parametrize("wrap_step", [lambda step: step, anygrad.compile(fullgraph=True)])
def test_teacher_statistics_do_not_change(wrap_step):
    model = Distiller([nn.BatchNorm1d(2).eval()]).train()
    step = wrap_step(lambda x: model.student(x) + model.teacher[0](x))
    for _ in range(5):
        step(anygrad.randn(4, 2) + 3)
    assert model.teacher[0].running_mean.tolist() == [0, 0]
    assert model.student.num_batches_tracked.item() == 5


@parametrize_containers
def test_train_updates_a_module_assigned_in_training_mode(wrap):
    model = Distiller(wrap(nn.Dropout()))
    assert get_modes(model.eval()) == [False] * 3 and get_modes(model.train()) == [True] * 3


def test_reassigning_a_container_keeps_the_recorded_modes():
    model = Distiller([nn.Dropout()]).eval()
    model.teacher += [nn.Dropout().eval()]
    assert get_modes(model.train()) == [True, True, True, False]


def test_train_preserves_eval_mode_of_appended_modules():
    model = Distiller([])
    model.teacher.extend([nn.Dropout().eval(), nn.Dropout()])
    assert get_modes(model.apply(nn.Module.eval).train()) == [True, True, False, True]


def test_train_updates_a_contained_module_that_is_also_an_attribute():
    model = Distiller(nn.Dropout().eval())
    model.aliases = [model.teacher]
    assert get_modes(model.train()) == [True] * 3


@pytest.fixture(params=["module", "parameter", "tensor"])
def torch_object(request):
    torch = pytest.importorskip("torch")
    return {
        "module": torch.nn.Dropout(),
        "parameter": torch.nn.Parameter(torch.ones(1)),
        "tensor": torch.ones(1),
    }[request.param]


def test_torch_objects_are_rejected(torch_object):
    model, layers = nn.Module(), nn.ModuleList()
    for add in (
        lambda value: setattr(model, "extra", value),
        *(
            lambda value, wrap=wrap: setattr(model, "extra", wrap(value))
            for wrap in CONTAINERS.values()
        ),
        lambda value: model.add_module("extra", value),
        lambda value: model.set_submodule("extra", value),
        lambda value: model.register_parameter("extra", value),
        lambda value: model.register_buffer("extra", value),
        lambda value: setattr(layers, "extra", value),
        layers.append,
        nn.Sequential,
        lambda value: nn.ModuleDict({"key": value}),
        lambda value: nn.ParameterList([value]),
        lambda value: nn.ParameterDict({"key": value}),
    ):
        with pytest.raises(TypeError, match="is a PyTorch"):
            add(torch_object)
    assert not vars(model) and not len(layers)


def test_a_torch_object_appended_to_a_plain_list_is_rejected_on_use(torch_object):
    model = Distiller([])
    model.teacher.append(torch_object)
    for method in (model.eval, model.state_dict):
        with pytest.raises(TypeError, match=r"'teacher\.0' is a PyTorch"):
            method()
    assert model.training
