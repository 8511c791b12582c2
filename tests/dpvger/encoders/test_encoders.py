import numpy as np
import pytest
import torch

from dpvger import Study
from dpvger.base.devices import CPU
from dpvger.encoders.choice import encoder_of
from dpvger.encoders.images import deskewed

COLUMNS = {"age": {"min": 20, "max": 80, "typical": 60}, "ward": {"values": ["east", "west", "day"]}}


def encoder(kind, height=28, width=28, channels=1):
    image = {"height": height, "width": width, "channels": channels}
    data = {"columns": COLUMNS} if kind == "table" else {"image": image}
    return encoder_of(Study(name="x", encoder=kind, data={"labels": [0, 1], **data}))


def ring(height=28, width=28, channels=1):
    """The same smooth picture at any size."""
    y, x = np.meshgrid(*((np.arange(size) + 0.5) / size - 0.5 for size in (height, width)), indexing="ij")
    picture = np.exp(-(((np.hypot(x, y) - 0.35) / 0.1) ** 2))
    return np.tile((255 * picture).astype(np.uint8)[None, :, :, None], channels)


def bar(slant=0.0, shift=0.0):
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, 28)] * 2, indexing="ij")
    return (-(((x - shift - slant * y) / 0.15) ** 2) - (y / 0.6) ** 4).exp()[None, None]


@pytest.mark.parametrize("kind", ["gradients", "colour", "dct", "pixels"])
@pytest.mark.parametrize("shape", [(4, 4, 1), (5, 40, 3), (36, 31, 3)])
def test_any_image_gives_a_finite_vector_of_its_own(kind, shape):
    images = np.random.default_rng(0).integers(0, 256, (6, *shape), dtype=np.uint8)
    images[:3] = 0
    images[1], images[2, 0, 0] = 255, 255
    coder = encoder(kind, *shape)
    vectors = coder.encode(images, CPU)
    assert vectors.shape == (6, coder.dimension)
    alone = torch.cat([coder.encode(image[None], CPU) for image in images])
    torch.testing.assert_close(vectors, alone, atol=2e-3, rtol=0)
    torch.testing.assert_close(coder.encode(images * np.uint16(257), CPU), vectors, atol=2e-3, rtol=0)
    assert coder.encode(images[:0], CPU).shape == (0, coder.dimension)


def test_gradients_sees_the_same_picture_at_any_size():
    small = encoder("gradients").encode(ring(), CPU)[0]
    large = encoder("gradients", 224, 160).encode(ring(224, 160), CPU)[0]
    assert small.norm() == pytest.approx(1, abs=1e-5)
    assert small @ large > 0.97


def test_gradients_tells_colours_of_equal_brightness_apart():
    red, green = encoder("gradients", channels=3).encode(
        np.concatenate([ring() * np.uint8([1, 0, 0]), ring() * np.uint8([0, 1, 0])]), CPU
    )
    assert 0 < red @ green < 0.99


@pytest.mark.parametrize(
    ("kind", "dimension", "expected"),
    [
        ("gradients", 275, [1.021, 0.864, 0.925, 0.421, -0.618, -1.385]),
        ("colour", 81, [-0.572, 0.118, 0.229, -0.011, -0.892, 0.273]),
        ("dct", 168, [0.083, -0.135, -0.017, -0.043, 0.036, -0.006]),
    ],
)
def test_a_vector_keeps_its_meaning(kind, dimension, expected):
    """Stored releases and models rest on these values. A different encoder needs a new name or key."""
    picture = ring() // 2 + (120 * bar(0.3, 0.1)).byte().permute(0, 2, 3, 1).numpy()
    vector = encoder(kind).encode(picture, CPU)[0]
    assert len(vector) == dimension
    assert [part.sum().item() for part in vector.chunk(6)] == pytest.approx(expected, abs=0.005)


def cell(side=28):
    """A purple ring with a grainy core on a pink ground."""
    grain = np.random.default_rng(0).integers(0, 60, (1, side, side, 3)) * (ring(side, side) < 9)
    core = np.pad(
        (ring(side, side) * [0.5, 0.7, 0.2] + grain)[:, ::2, ::2], [(0, 0), *[(side // 4,) * 2] * 2, (0, 0)]
    )
    return ([240, 210, 200] - core).clip(0).astype(np.uint8)


def test_colour_sees_a_stain_and_not_where_it_lies():
    pictures = [cell(), np.roll(cell(), (4, -3), (1, 2)), np.rot90(cell(), 1, (1, 2)), cell()[..., [1, 0, 2]]]
    first, moved, turned, restained = encoder("colour", channels=3).encode(np.concatenate(pictures), CPU)
    assert first.norm() == pytest.approx(1, abs=1e-5)
    assert (first - turned).norm() < 1e-3
    assert (first - moved).norm() < 0.1 < 0.4 < (first - restained).norm()


def test_colour_sees_grain_that_shrinking_would_lose():
    grain = np.random.default_rng(0).integers(0, 30, (1, 96, 96, 1), np.uint8)
    coder = encoder("colour", 96, 96, 3)
    smooth, rough = coder.encode(np.concatenate([cell(96) // 2 + 15, cell(96) // 2 + grain]), CPU)
    assert (smooth - rough)[136:].norm() > (smooth - rough)[:136].norm()
    assert [part.sum().item() for part in smooth.chunk(6)] == pytest.approx(
        [-0.383, -0.507, 0.363, -1.422, -0.015, -0.484], abs=0.005
    )


def test_slant_and_position_are_removed():
    def likeness(first, second):
        return torch.cosine_similarity(first.flatten(), second.flatten(), 0)

    assert likeness(bar(), bar(0.5, 0.2)) < 0.6
    assert likeness(deskewed(bar()), deskewed(bar(0.5, 0.2))) > 0.97


@pytest.mark.parametrize("shape", [(28, 28, 1), (64, 48, 3)])
def test_dct_decodes_to_the_picture(shape):
    coder, picture = encoder("dct", *shape), ring(*shape)
    decoded = coder.decode(coder.encode(picture, CPU))
    assert decoded.shape == picture.shape
    assert np.abs(decoded - picture.astype(int)).mean() < 15


def test_a_table_is_clamped_and_centred_and_missing_cells_are_zero():
    coder = encoder("table")
    vectors = coder.encode(np.float32([[70, 2], [np.inf, 0], [np.nan, np.nan]]), CPU)
    expected = torch.tensor([[3, -1, -1, 2], [6, 2, -1, -1], [0, 0, 0, 0]]) / 3
    torch.testing.assert_close(vectors, expected)
    assert coder.decode(vectors[:2]).tolist() == [[70, 2], [80, 0]]


def test_a_binned_number_is_shared_between_neighbouring_bins():
    def study(**keys):
        columns = {"x": {"min": 0, "max": 8, **keys}}
        return Study(name="x", encoder="table", data={"labels": [0, 1], "columns": columns})

    coder = encoder_of(study(bins=4))
    vectors = coder.encode(np.float32([[-np.inf], [3.5], [8], [np.nan]]), CPU)
    assert (4 * vectors).tolist() == [[3, -1, -1, -1], [-1, 2, 0, -1], [-1, -1, -1, 3], [0, 0, 0, 0]]
    assert coder.decode(vectors[:3]).tolist() == [[1], [3], [7]]
    assert len({study().digest, study(bins=4).digest, study(bins=5).digest}) == 3
