"""Writes a Keras network as tf2onnx and TFLite's converter do: NAME FOLDER.

It is a program of its own because TensorFlow and PyTorch do not share a process well.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
from keras import layers

SHAPE = (96, 96, 3)
# Expansion, kernel, stride, channels and repeats of each stage.
LITE0 = [
    (1, 3, 1, 16, 1),
    (6, 3, 2, 24, 2),
    (6, 5, 2, 40, 2),
    (6, 3, 2, 80, 3),
    (6, 5, 1, 112, 3),
    (6, 5, 2, 192, 4),
    (6, 3, 1, 320, 1),
]


def normalised(x, layer, activate=True):
    x = layers.BatchNormalization()(layer(x))
    return layers.ReLU(6.0)(x) if activate else x


def efficientnet_lite0():
    image = keras.Input(SHAPE)
    x = normalised(image, layers.Conv2D(32, 3, 2, "same", use_bias=False))
    for expansion, kernel, stride, channels, repeats in LITE0:
        for repeat in range(repeats):
            y = x if expansion == 1 else normalised(x, layers.Conv2D(x.shape[-1] * expansion, 1))
            y = normalised(y, layers.DepthwiseConv2D(kernel, 1 if repeat else stride, "same"))
            y = normalised(y, layers.Conv2D(channels, 1), activate=False)
            x = x + y if repeat else y
    x = layers.AveragePooling2D(3)(normalised(x, layers.Conv2D(1280, 1)))
    return keras.Model(image, layers.Dense(100)(layers.Flatten()(x)))


def segmenter():
    image = keras.Input(SHAPE)
    skip = normalised(image, layers.Conv2D(7, 3, padding="same", dilation_rate=2))
    x = layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2)(
        layers.MaxPooling2D(3, 2, "same")(skip)
    )
    x = layers.LeakyReLU(0.2)(layers.Conv2D(10, 3)(layers.ZeroPadding2D(((2, 0), (0, 2)))(x)))
    ups = [layers.UpSampling2D(2, interpolation=mode)(x) for mode in ("nearest", "bilinear")]
    return keras.Model(
        image, layers.Conv2D(4, 1, activation="sigmoid")(layers.Concatenate()([skip, *ups]))
    )


def application(name, **options):
    options = {"weights": None, "classes": 100, "classifier_activation": None, **options}
    return lambda: getattr(keras.applications, name)(input_shape=SHAPE, **options)


NETWORKS = {
    "mobilenet_v1": application("MobileNet", alpha=0.5),
    "mobilenet_v2": application("MobileNetV2", alpha=0.35),
    "mobilenet_v3": application("MobileNetV3Small", include_preprocessing=False),
    "efficientnet_lite0": efficientnet_lite0,
    "segmenter": segmenter,
}


def convert(network, samples, kind):
    converter = tf.lite.TFLiteConverter.from_keras_model(network)
    if kind != "float32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if kind == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if kind == "int8":
        converter.representative_dataset = lambda: ([sample[None]] for sample in samples)
        converter.inference_input_type, converter.inference_output_type = tf.uint8, tf.float32
    return converter.convert()


def main(name, folder):
    keras.utils.set_random_seed(0)
    network = NETWORKS[name]()
    samples = np.random.default_rng(0).uniform(-1, 1, (8, *SHAPE)).astype(np.float32)
    # With their first statistics, the outputs would vanish and compare as equal.
    for layer in network.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
            layer.beta.assign(np.random.uniform(0.5, 1.5, layer.beta.shape))
            layer.gamma.assign(np.random.uniform(0.3, 0.8, layer.gamma.shape))
    network(samples, training=True)
    for kind in ("float32", "float16", "weights", "int8"):
        Path(folder, f"{kind}.tflite").write_bytes(convert(network, samples, kind))
    signature = [tf.TensorSpec((None, *SHAPE), name="x")]
    function = tf.function(lambda x: network(x), input_signature=signature)
    tf2onnx.convert.from_function(function, signature, output_path=f"{folder}/model.onnx")


if __name__ == "__main__":
    main(*sys.argv[1:])
