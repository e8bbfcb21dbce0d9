"""A whole output format: each weight as float16, after rounding."""

import math

import torch

from ptq.export.exporter import FOLDER, TRY_IT, Exporter, Runtime
from ptq.export.repacking import write_checkpoint


class Toy(Exporter):
    def check(self, layers):
        pass

    def layer_bits(self, scheme, shape):
        return 16 * math.prod(shape)

    def runtimes(self, layers):
        return [Runtime("toy", "The toy", commands=[(TRY_IT, ["play", FOLDER])])]

    def write(self, solved):
        def encode(name):
            return {"weight": solved.read_layer(name).weight.dequantize(torch.float16)}

        write_checkpoint(solved, solved.folder, encode, config={})
