import io
import random

from PIL import Image


def noise(size, seed=0, mode="RGB", kind="PNG", **options):
    image = Image.frombytes(mode, size, random.Random(seed).randbytes(len(mode) * size[0] * size[1]))
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
