"""Tiny detectors with the YOLO family's heads. Each finds cells that are all red (class 0) or all green (class 1)."""

import numpy as np
from PIL import Image

from tests.ship.models import write

WIDTH, HEIGHT, STRIDES = 96, 64, (8, 16, 32)
RED, GREEN = (255, 0, 0), (0, 255, 0)
OBJECTNESS = [([8, 8, -16], -5)]
CLASSES = [([4, -4, 0], 0), ([-4, 4, 0], 0)]
CLASSES_ALONE = [([8, -4, -4], -5), ([-4, 8, -4], -5)]
PYRAMID = """
    p8 = AveragePool<kernel_shape=[8,8], strides=[8,8]>(image)
    p16 = AveragePool<kernel_shape=[2,2], strides=[2,2]>(p8)
    p32 = AveragePool<kernel_shape=[2,2], strides=[2,2]>(p16)
"""


def head(rows):
    weights, bias = zip(*rows, strict=True)
    return np.float32(weights)[..., None, None], np.float32(bias)


def cells(stride):
    y, x = np.mgrid[: HEIGHT // stride, : WIDTH // stride]
    return np.float32([x, y])


def model(path, outputs, body, **constants):
    text = f"net (float[1,3,{HEIGHT},{WIDTH}] image) => ({outputs}) {{ {PYRAMID} {body} }}"
    return write(path, text, **{name: np.asarray(value) for name, value in constants.items()})


def yolov5(path):
    """It has two anchors, of which the second never fires."""
    box = [([0.02, -0.02, 0], 0)] * 4
    w, b = head(box + OBJECTNESS + CLASSES + box + [([1, 0, 0], -7)] + CLASSES)
    body, constants = "", {"w": w, "b": b, "two": np.float32(2), "parts": [2, 2, 3], "rows": [1, -1, 7]}
    for s in STRIDES:
        body += f"""
            c{s} = Conv(p{s}, w, b)
            r{s} = Reshape(c{s}, shape{s})
            t{s} = Transpose<perm=[0,1,3,4,2]>(r{s})
            s{s} = Sigmoid(t{s})
            xy{s}, wh{s}, p{s}s = Split<axis=4>(s{s}, parts)
            a{s} = Mul(xy{s}, two)
            b{s} = Add(a{s}, grid{s})
            d{s} = Mul(b{s}, stride{s})
            e{s} = Mul(wh{s}, two)
            f{s} = Pow(e{s}, two)
            g{s} = Mul(f{s}, anchors{s})
            h{s} = Concat<axis=4>(d{s}, g{s}, p{s}s)
            o{s} = Reshape(h{s}, rows)"""
        constants |= {
            f"shape{s}": [1, 2, 7, HEIGHT // s, WIDTH // s],
            f"grid{s}": np.moveaxis(cells(s), 0, -1) - np.float32(0.5),
            f"stride{s}": np.float32(s),
            f"anchors{s}": np.float32([s, s, 2 * s, s]).reshape(2, 1, 1, 2),
        }
    return model(path, "float[1,252,7] y", body + " y = Concat<axis=1>(o8, o16, o32)", **constants)


def _levels(channels):
    body = "".join(f"c{s} = Conv(p{s}, w, b)  r{s} = Reshape(c{s}, flat)\n" for s in STRIDES)
    grid = np.concatenate([cells(s).reshape(2, -1) for s in STRIDES], 1)
    strides = np.concatenate([np.full(cells(s)[0].size, s, "f") for s in STRIDES])
    return body + "all = Concat<axis=2>(r8, r16, r32)\n", {"flat": [1, channels, -1]}, grid, strides


def yolox(path, decoded=False):
    """By default its export leaves the grids to the user."""
    w, b = head([([0.02, 0, 0], 0.5)] * 2 + [([0, 0.02, 0], 0)] * 2 + OBJECTNESS + CLASSES)
    body, constants, grid, strides = _levels(7)
    body += "xy, wh, logits = Split<axis=1>(all, parts)  scores = Sigmoid(logits)\n"
    if decoded:
        body += "a = Add(xy, grid)  centre = Mul(a, strides)  e = Exp(wh)  size = Mul(e, strides)\n"
        constants |= {"grid": grid, "strides": strides}
    body += f"j = Concat<axis=1>({'centre, size' if decoded else 'xy, wh'}, scores)  y = Transpose<perm=[0,2,1]>(j)"
    return model(path, "float[1,126,7] y", body, w=w, b=b, parts=[2, 2, 3], **constants)


def yolov8(path, ending="y = Concat<axis=1>(boxes, scores)", outputs="float[1,6,126] y", **more):
    """Each edge's distance is the mean of a softmax over four bins."""
    w, b = head([([0.1, 0, -0.1], logit) for logit in (0, 0, -6, -6) * 4] + CLASSES_ALONE)
    body, constants, grid, strides = _levels(18)
    body += """
        bins, logits = Split<axis=1>(all, parts)
        a = Reshape(bins, by_edge)
        t = Transpose<perm=[0,2,1,3]>(a)
        s = Softmax<axis=1>(t)
        m = Conv(s, ramp)
        distances = Reshape(m, edges)
        before, after = Split<axis=1>(distances, halves)
        low = Sub(anchors, before)
        high = Add(anchors, after)
        twice = Add(low, high)
        centre = Div(twice, two)
        size = Sub(high, low)
        cell_boxes = Concat<axis=1>(centre, size)
        boxes = Mul(cell_boxes, strides)
        scores = Sigmoid(logits)
    """
    constants |= {"parts": [16, 2], "by_edge": [1, 4, 4, -1], "edges": [1, 4, -1], "halves": [2, 2]}
    constants |= {"ramp": np.arange(4, dtype="f").reshape(1, 4, 1, 1), "two": np.float32(2)} | more
    return model(path, outputs, body + ending, w=w, b=b, anchors=grid + np.float32(0.5), strides=strides, **constants)


def stock_yolox(path, decoded=False):
    """It takes BGR in 0..255 through a Focus stem, has 80 classes, and joins each level's parts before the levels."""
    stem = np.zeros((3, 12, 1, 1), "f")
    for channel in range(12):
        stem[2 - channel % 3, channel] = 1 / 4 / 255
    body, constants = "", {"stem": stem, "ends": [2**31] * 2, "axes": [2, 3], "steps": [2, 2], "flat": [1, 85, -1]}
    for name, starts in zip("abcd", ([0, 0], [1, 0], [0, 1], [1, 1]), strict=True):
        body += f"{name} = Slice(image, from_{name}, ends, axes, steps)\n"
        constants[f"from_{name}"] = starts
    body += "focus = Concat<axis=1>(a, b, c, d)  rgb = Conv(focus, stem)\n"
    body += PYRAMID.replace("image", "rgb").replace("[8,8]", "[4,4]")
    # Cells with no object have large boxes, as a trained head's do.
    sizes = [([-2.5, -2.5, 0], 2.5)] * 2
    rows = {"box": [([0.02, 0, 0], 0.5)] * 2 + sizes, "object": OBJECTNESS, "class": CLASSES + [([0, 0, 0.1], -6)] * 78}
    for name, each in rows.items():
        constants[f"w_{name}"], constants[f"b_{name}"] = head(each)
    for s in STRIDES:
        body += "".join(f"{name}{s} = Conv(p{s}, w_{name}, b_{name})\n" for name in rows)
        body += f"""o{s} = Sigmoid(object{s})  c{s} = Sigmoid(class{s})
            j{s} = Concat<axis=1>(box{s}, o{s}, c{s})  r{s} = Reshape(j{s}, flat)\n"""
    body += f"all = Concat<axis=2>(r8, r16, r32)  {'t' if decoded else 'y'} = Transpose<perm=[0,2,1]>(all)\n"
    if decoded:
        *_, grid, strides = _levels(85)
        body += """xy, wh, scores = Split<axis=2>(t, parts)  cell = Add(xy, grid)  centre = Mul(cell, strides)
            e = Exp(wh)  size = Mul(e, strides)  y = Concat<axis=2>(centre, size, scores)"""
        constants |= {"parts": [2, 2, 81], "grid": grid.T.copy(), "strides": strides[:, None]}
    text = f"net (float[1,3,{HEIGHT},{WIDTH}] image) => (float[1,126,85] y) {{ {body} }}"
    return write(path, text, **{name: np.asarray(value) for name, value in constants.items()})


def yolov8_with(path, extra):
    """It has `extra` more columns behind its scores, which happen to lie in 0..1."""
    ending = "more = Mul(first, tenths)  y = Concat<axis=1>(boxes, scores, more)"
    ending = "first, second = Split<axis=1>(scores)  " + ending
    return yolov8(path, ending, f"float[1,{6 + extra},126] y", tenths=np.full((extra, 1), 0.1, "f"))


def yolov10(path, extra=0, best=30):
    """It gives corners, a score and a class for its `best` candidates, or for all; and then `extra` columns."""
    ending = """
        ends = Concat<axis=1>(low, high)  corners = Mul(ends, strides)  score = ReduceMax<axes=[1]>(scores)
        number = ArgMax<axis=1>(scores)  kind = Cast<to=1>(number)
    """
    ending += "more = Sub(score, ones)  table = Concat<axis=1>(corners, score, kind, more)" if extra else ""
    ending += "" if extra else "table = Concat<axis=1>(corners, score, kind)"
    if best:
        ending += """ line = Reshape(score, vector)  top, order = TopK(line, best)
            rows = Gather<axis=2>(table, order)"""
    ending += f" y = Transpose<perm=[0,2,1]>({'rows' if best else 'table'})"
    constants = {"vector": [-1], "best": [best], "ones": np.ones((extra or 1, 1), "f")}
    return yolov8(path, ending, f"float[1,{best or 126},{6 + extra}] y", **constants)


def bare_head(path, rows, anchors=1, sigmoid=True):
    """Its convolutions' results are only laid out in rows, perhaps after a sigmoid."""
    w, b = head(rows * anchors)
    body, constants, *_ = _levels(len(rows))
    body += f"s = {'Sigmoid' if sigmoid else 'Identity'}(all)  y = Transpose<perm=[0,2,1]>(s)"
    return model(path, f"float[1,{126 * anchors},{len(rows)}] y", body, w=w, b=b, **constants)


def segmenter(path):
    """It gives background, red and green at an eighth of the size."""
    w, b = head([([0, 0, 0.1], 0), *CLASSES_ALONE])
    return model(path, "float[1,3,8,12] y", "y = Conv(p8, w, b)", w=w, b=b)


def scene(seed, zoom=1, rows=48):
    """Returns a grey frame with a red and a green square, which fill cells once it is letterboxed; and their boxes."""
    random = np.random.default_rng(seed)
    frame = random.integers(100, 128, (rows * zoom, WIDTH * zoom, 3), np.uint8)
    boxes = []
    for colour, columns in ((RED, (0, 5)), (GREEN, (6, 12))):
        x, y = random.integers(*columns) * 8 * zoom, random.integers(rows // 8) * 8 * zoom
        frame[y : y + 8 * zoom, x : x + 8 * zoom] = colour
        boxes.append([x, y, x + 8 * zoom, y + 8 * zoom])
    return frame, np.float32(boxes)


def write_scenes(folder, count):
    """Writes pictures, and their labels where YOLO keeps them."""
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    for seed in range(count):
        frame, boxes = scene(seed, 1 + seed % 2)
        Image.fromarray(frame).save(folder / f"images/{seed:02}.png")
        shares = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]) / (frame.shape[1::-1] * 2)
        lines = (f"{number} {' '.join(map(str, box))}\n" for number, box in enumerate(shares))
        (folder / f"labels/{seed:02}.txt").write_text("".join(lines))
    return folder / "images"
