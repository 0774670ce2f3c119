"""Writes MobileNetV1 with seeded random weights as an int8 TFLite file: FILE."""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf


def main(path: str) -> None:
    keras.utils.set_random_seed(0)
    network = keras.applications.MobileNet(weights=None, classifier_activation=None)
    samples = np.random.default_rng(0).uniform(-1, 1, (4, 224, 224, 3)).astype(np.float32)
    for layer in network.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            layer.beta.assign(np.random.uniform(0.5, 1.5, layer.beta.shape))
    network(samples, training=True)
    converter = tf.lite.TFLiteConverter.from_keras_model(network)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([sample[None]] for sample in samples)
    converter.inference_input_type = converter.inference_output_type = tf.int8
    Path(path).write_bytes(converter.convert())


if __name__ == "__main__":
    main(*sys.argv[1:])
