"""Small networks and data to train on, and the command that does it."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from product import BINARY, attempt, cli

CFG = """
[net]
channels=1
height=12
width=12
batch=24
learning_rate=0.05
momentum=0.9
decay=0.0005
policy=poly
power=2
max_batches=30
[convolutional]
batch_normalize=1
filters=20
size=3
pad=1
activation=leaky
[convolutional]
batch_normalize=1
filters=20
size=3
pad=1
activation=relu
[shortcut]
from=-2
[route]
layers=-1,0
[maxpool]
size=2
stride=2
[dropout]
probability=0.2
[connected]
output=3
activation=linear
[softmax]
"""
RUN = ["train", "--model", "net.cfg", "--data", "d.sealed", "--state", "state", "-o", "out.sealed"]


def stripes(count=100, seed=0):
    """Noisy images, whose class is where their bright stripe is."""
    chance, y = np.random.default_rng(seed), np.arange(count) % 3
    x = chance.integers(0, 150, (count, 12, 12), np.uint8)
    x[np.arange(count), 4 * y] += 100
    return x, y


def seal(x, y, name="d", *flags):
    np.savez(f"{name}.npz", x=x, y=y)
    return cli("data", "seal", f"{name}.npz", *flags)


def prepare():
    Path("net.cfg").write_text(CFG)
    Path("names.txt").write_text("secret top\nsecret middle\nsecret bottom\n")
    seal(*stripes(), "d", "--labels", "names.txt")
    seal(*stripes(50, 1), "v", "--labels", "names.txt")


def command(*flags, **places):
    line = list(RUN)
    for name, value in places.items():
        line[line.index("-o" if name == "output" else f"--{name}") + 1] = value
    return [*line, *flags]


def train(*flags, env=None, **places):
    """Each step's line, and then the result."""
    done = attempt(*command(*flags, **places), "--json", env=env)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def start(*arguments):
    return subprocess.Popen([BINARY, *map(str, arguments), "--json"], stdout=subprocess.PIPE)


def weights(sealed="out.sealed"):
    cli("unseal", sealed, "-o", "out.onnx")
    found = onnx.load("out.onnx").graph.initializer
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in found}


class Net:
    """An ONNX model with random weights, layer by layer."""

    def __init__(self, *shape):
        self.shape, self.nodes, self.weights = shape, [], {}
        self.chance, self.last = np.random.default_rng(0), "x"

    def add(self, operator, *more, of=None, **attributes):
        name = f"{operator.lower()}{len(self.nodes)}"
        inputs = [of or self.last]
        for position, operand in enumerate(more):
            if not isinstance(operand, str):
                self.weights[operand := f"{name}.{position}"] = np.float32(more[position])
            inputs.append(operand)
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        self.last = name
        return name

    def draw(self, *shape):
        return self.chance.standard_normal(shape) / np.sqrt(np.prod(shape[1:]) if shape[1:] else 9)

    def conv(self, inputs, outputs, size=(3, 3), bias=True, **attributes):
        kernel = self.draw(outputs, inputs // attributes.get("group", 1), *size)
        return self.add("Conv", kernel, *[self.draw(outputs)] * bias, **attributes)

    def norm(self, channels):
        gain, shift, mean, root = (self.draw(channels) for _ in range(4))
        return self.add("BatchNormalization", 1 + gain, shift, mean, 1 + root**2, momentum=0.8)

    def dense(self, inputs, outputs):
        self.add("Flatten")
        return self.add("Gemm", self.draw(outputs, inputs), self.draw(outputs), transB=1)

    def save(self, path="net.onnx"):
        x = helper.make_tensor_value_info("x", 1, ["batch", *self.shape])
        y = helper.make_tensor_value_info(self.last, 1, None)
        stored = [
            numpy_helper.from_array(np.asarray(value), name) for name, value in self.weights.items()
        ]
        graph = helper.make_graph(self.nodes, "net", [x], [y], stored)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
        return path


def residual():
    net = Net(3, 14, 13)
    net.conv(3, 20, bias=False, pads=[1] * 4)
    net.norm(20)
    trunk = net.add("Relu")
    net.conv(20, 20, bias=False, pads=[1] * 4)
    net.norm(20)
    net.add("Add", trunk)
    both = net.add("LeakyRelu", alpha=0.1)
    net.conv(20, 32, (1, 1))
    net.add("Concat", both, trunk, axis=1)
    net.add("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    net.add("Dropout", 0.25)
    net.add("GlobalAveragePool")
    net.dense(72, 5)
    net.add("Softmax")
    return net


def windows():
    net = Net(2, 19, 22)
    net.add("Sub", [[[0.3]], [[-0.2]]])
    net.conv(2, 7, (5, 4), strides=[2, 1], pads=[2, 1, 2, 1])
    net.add("Tanh")
    net.conv(7, 33, strides=[1, 2], dilations=[2, 1], pads=[1, 0, 1, 0])
    net.add("Clip", -0.3, 0.6)
    net.add("AveragePool", kernel_shape=[3, 2], strides=[1, 1], pads=[1, 0, 1, 0])
    net.conv(33, 1, (1, 1), strides=[2, 2], pads=[1] * 4)
    net.add("Mul", 1.5)
    net.conv(1, 1, pads=[1] * 4)
    net.add("AveragePool", kernel_shape=[2, 2], pads=[1] * 4, count_include_pad=1)
    net.dense(6 * 7, 5)
    return net


def groups():
    net = Net(3, 9, 9)
    net.conv(3, 24)
    net.add("LeakyRelu", alpha=-0.2)
    net.conv(24, 24, group=24, strides=[2, 2], pads=[1] * 4, bias=False)
    net.norm(24)
    net.add("Clip", 0.0, 6.0)
    twice = net.conv(24, 36, group=3, pads=[1] * 4)
    net.add("Add", twice)
    net.add("GlobalMaxPool")
    net.dense(36, 5)
    return net


def wide():
    """Its weights are cut into pieces, and its batch into slabs."""
    net = Net(16, 30, 30)
    net.conv(16, 40)
    net.add("Relu")
    net.add("MaxPool", kernel_shape=[2, 2], strides=[2, 2])
    net.dense(40 * 14 * 14, 100)
    net.add("Sigmoid")
    net.add("MatMul", net.draw(50, 100).T)
    net.add("Add", net.draw(50))
    net.norm(50)
    net.dense(50, 5)
    return net


NETS = {build.__name__: build for build in (residual, windows, groups, wide)}


def noise(net, count=40):
    chance = np.random.default_rng(1)
    return chance.standard_normal((count, *net.shape), np.float32), np.arange(count) % 5
