"""Darknet's forward pass in NumPy, which makes up its weights as it goes."""

import struct

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

HEADER = struct.pack("<3iq", 0, 2, 0, 7)
ACTIVATIONS = {
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "leaky": lambda x: np.maximum(x, x * np.float32(0.1)),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "swish": lambda x: x / (1 + np.exp(-x)),
}


def sections(text):
    found = []
    for line in ("".join(line.split()) for line in text.splitlines()):
        if line.startswith("["):
            found.append({"kind": line.strip("[]")})
        elif "=" in line and line[0] != "#":
            found[-1].setdefault(*line.split("="))
    return found


def windows(x, size, stride, pads, fill):
    padded = np.pad(x, [(0, 0), pads, pads], constant_values=fill)
    return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]


class Network:
    """Runs one image through the cfg `text`, and writes the weights that it used to `file`."""

    def __init__(self, text, file, transposed=False, fork=False):
        net, *layers = sections(text)
        self.file, self.transposed, self.random = file, transposed, np.random.default_rng(0)
        self.fork = fork
        self.input = self.uniform(0, 1, *(int(net[key]) for key in ("channels", "height", "width")))
        self.results, self.outputs, x = [], {}, self.input
        for self.options in layers:
            x = getattr(self, self.options["kind"])(x)
            x = ACTIVATIONS[self.options.get("activation", "linear")](x)
            self.results.append(x)
        self.outputs = self.outputs or {"output": (x.ravel() if x[0].size == 1 else x)[None]}

    def uniform(self, low, high, *shape):
        return low + (high - low) * self.random.random(shape, np.float32)

    def get(self, key, default=1):
        return type(default)(self.options.get(key, default))

    def list(self, key):
        return [int(entry) for entry in self.options[key].split(",")]

    def filters(self, outputs, depth):
        return self.uniform(-1, 1, outputs, depth) * np.float32(2 / depth**0.5)

    def finish(self, sums):
        """The layer's result, its bias, and its statistics, which keep the result tame."""
        bias = self.uniform(-0.5, 0.5, len(sums), 1, 1)
        if not self.get("batch_normalize", 0):
            return sums + bias, bias, []
        gain, mean = self.uniform(0.2, 0.6, *bias.shape), sums.mean((1, 2), keepdims=True)
        variance = sums.var() * self.uniform(1, 2, *bias.shape)
        deviation = np.sqrt(variance + 1e-5) if self.fork else np.sqrt(variance) + 1e-6
        result = (sums - mean) / np.float32(deviation) * gain + bias
        return result, bias, [gain, mean, variance]

    def write(self, *arrays):
        for array in arrays:
            self.file.write(array.astype("<f4").tobytes())

    def convolutional(self, x):
        size, groups = self.get("size"), self.get("groups")
        pad = size // 2 if self.get("pad", 0) else self.get("padding", 0)
        patches = windows(x, size, self.get("stride"), (pad, pad), 0).transpose(0, 3, 4, 1, 2)
        columns = patches.reshape(groups, -1, patches.shape[3] * patches.shape[4])
        weights = self.filters(self.get("filters"), columns.shape[1])
        sums = weights.reshape(groups, -1, columns.shape[1]) @ columns
        result, bias, statistics = self.finish(sums.reshape(-1, *patches.shape[3:]))
        self.write(bias, *statistics, weights)
        return result

    def connected(self, x):
        weights = self.filters(self.get("output"), x.size)
        result, bias, statistics = self.finish((weights @ x.ravel())[:, None, None])
        self.write(bias, weights.T if self.transposed else weights, *statistics)
        return result

    def maxpool(self, x):
        size = self.get("size", self.get("stride"))
        padding = self.get("padding", size - 1)
        pads = (padding // 2, padding - padding // 2)
        return windows(x, size, self.get("stride"), pads, -np.inf).max((3, 4))

    def avgpool(self, x):
        return x.mean((1, 2), keepdims=True)

    def shortcut(self, x):
        other, out = self.results[self.get("from")], x.copy()
        stride, sample = max(other.shape[2] // x.shape[2], 1), max(x.shape[2] // other.shape[2], 1)
        c, h, w = np.minimum(x.shape, other.shape)
        part = out[:c, : h * sample : sample, : w * sample : sample]
        part *= self.get("alpha", 1.0)
        part += self.get("beta", 1.0) * other[:c, : h * stride : stride, : w * stride : stride]
        return out

    def route(self, x):
        parts = [np.split(self.results[n], self.get("groups")) for n in self.list("layers")]
        return np.concatenate([part[self.get("group_id", 0)] for part in parts])

    def upsample(self, x):
        stride = self.get("stride", 2)
        return x.repeat(stride, 1).repeat(stride, 2) * self.get("scale", 1.0)

    def crop(self, x):
        h, w = self.get("crop_height"), self.get("crop_width")
        top, left = (x.shape[1] - h) // 2, (x.shape[2] - w) // 2
        return x[:, top : top + h, left : left + w] * 2 - 1

    def softmax(self, x):
        scores = x.reshape(self.get("groups"), -1) / self.get("temperature", 1.0)
        powers = np.exp(scores - scores.max(1, keepdims=True))
        return (powers / powers.sum(1, keepdims=True)).reshape(-1, 1, 1)

    def dropout(self, x):
        return x

    cost = dropout

    def yolo(self, x):
        anchors = np.reshape(self.list("anchors"), (-1, 2))[self.list("mask")]
        cells = x.transpose(1, 2, 0).reshape(*x.shape[1:], len(anchors), -1)
        boxes, spread = ACTIVATIONS["logistic"](cells), self.get("scale_x_y", 1.0)
        corners = np.indices(x.shape[1:])[::-1].transpose(1, 2, 0)[:, :, None]
        boxes[..., :2] = (corners + boxes[..., :2] * spread - (spread - 1) / 2) / x.shape[:0:-1]
        boxes[..., 2:4] = np.exp(cells[..., 2:4]) * anchors / self.input.shape[:0:-1]
        boxes[..., 5:] *= boxes[..., 4:5]
        self.outputs[f"yolo_{len(self.results)}"] = boxes.reshape(1, -1, boxes.shape[-1])
        return x
