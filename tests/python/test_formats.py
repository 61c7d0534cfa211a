"""A card's formats are tags on a storage, and change no value."""

import pytest
import torch

import torch_npu
from support import assert_replay_is_eager, no_host_calls
from torch_npu import Format, get_npu_format, npu_format_cast


@pytest.mark.parametrize("device", ["npu", "cpu"])
@pytest.mark.parametrize("names", [torch_npu, torch.ops.npu], ids=["module", "ops"])
def test_a_cast_keeps_values_and_gives_its_format_back(names, device):
    values = torch.randn(2, 3, 4, 5)
    for tag in set(Format) - {Format.UNDEFINED}:
        x = values.to(device, copy=True)
        with no_host_calls():
            cast = names.npu_format_cast(x, int(tag), customize_dtype=None, input_dtype=None)
            back = names.npu_format_cast(cast, torch.empty(3, device=device))
        assert torch.equal(back.cpu(), values)
        assert names.get_npu_format(back) == Format.ND
        assert names.get_npu_format(names.npu_format_cast(x, tag)) == tag


def test_the_default_format_follows_the_rank():
    tags = [str(get_npu_format(torch.empty([2] * rank, device="npu"))) for rank in range(7)]
    assert tags == ["ND", "ND", "ND", "ND", "NCHW", "NCDHW", "ND"]
    assert get_npu_format(torch.empty(2, 2, 2, 2, device="npu")[0]) == Format.NCHW
    assert get_npu_format(npu_format_cast(torch.ones(4).npu(), 29)) == Format.ND


def test_the_tag_belongs_to_the_storage():
    layer, x = torch.nn.Linear(4, 3).npu(), torch.randn(2, 4).npu()
    expected, old = layer(x), layer.weight.data
    layer.weight.data = npu_format_cast(layer.weight.data, Format.FRACTAL_NZ)
    weight = layer.weight
    for own in (weight, weight.t(), weight[1:], weight.detach(), torch.nn.Parameter(weight.data)):
        assert get_npu_format(own) is Format.FRACTAL_NZ
    assert get_npu_format(old) is Format.ND
    assert torch.equal(layer(x), expected)


def test_a_cast_copies_only_where_a_card_does():
    x = torch.zeros(4, 4, device="npu")
    assert npu_format_cast(x, -1) is npu_format_cast(x, 2) is npu_format_cast(x, 0) is x
    cast = npu_format_cast(x, 29)
    assert npu_format_cast(cast, 29) is cast
    cast.add_(1)
    assert not x.any()


@pytest.mark.parametrize("names", [torch_npu, torch.ops.npu], ids=["module", "ops"])
def test_a_cast_in_place_takes_a_format_or_values(names):
    x = torch.zeros(1, 1, device="npu")
    assert names.npu_format_cast_(x, 29) is x
    assert names.npu_format_cast_(x, torch.full((1, 1), 3.0, device="npu")) is x
    assert (get_npu_format(x), x.item()) == (29, 3)


@pytest.mark.usefixtures("fresh_dynamo")
def test_a_cast_has_a_gradient_and_is_captured_and_traced():
    def doubled(x):
        return npu_format_cast(x, 29) + torch.ops.npu.npu_format_cast(x, 3)

    x = torch.randn(3, 3, device="npu", requires_grad=True)
    for function in doubled, torch.compile(doubled, backend="aot_eager", fullgraph=True):
        assert torch.autograd.grad(function(x).sum(), x)[0].eq(2).all()
    assert_replay_is_eager(doubled, x.detach())
    tag = torch.compile(lambda x: get_npu_format(x), backend="eager")(npu_format_cast(x.data, 29))
    assert tag == 29


@pytest.mark.parametrize("names", [torch_npu, torch.ops.npu], ids=["module", "ops"])
def test_empty_with_format(names):
    x = names.empty_with_format((2, 3), dtype=torch.int8, device="npu", acl_format=29)
    assert (x.shape, x.dtype, x.is_npu, get_npu_format(x)) == ((2, 3), torch.int8, True, 29)
    assert get_npu_format(names.empty_with_format([1, 2, 3, 4])) == Format.NCHW
    assert get_npu_format(names.empty_with_format([1, 2], acl_format=0)) == Format.ND


def test_an_unknown_format_is_refused():
    with pytest.raises(RuntimeError, match="7 is not a format"):
        npu_format_cast(torch.ones(2, 2).npu(), 7)


def test_dtype_names_are_a_cards_numbers():
    names = ["int4", "hifloat8", "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2"]
    assert [getattr(torch_npu, name) for name in names] == [285, 290, 292, 293, 296]
