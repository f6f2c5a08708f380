"""The color jitter of the YOLO recipes."""

import cv2
import numpy as np

HUE_COUNT = 180


def scale_hsv(image: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Multiply hue (which wraps), saturation and value of a contiguous uint8 image by three factors, in place.

    Only three bands have a hue and a saturation; any other number are multiplied by the last factor.
    """
    if image.shape[2] != 3:
        flat = image.reshape(len(image), -1)
        cv2.convertScaleAbs(flat, flat, factors[2])
        return image
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)
    if factors[0] * HUE_COUNT > 255:  # OpenCV wraps any hue that still fits a byte
        hsv[..., 0], factors = hsv[..., 0] * factors[0] % HUE_COUNT, np.array([1, *factors[1:]])
    return cv2.cvtColor(cv2.transform(hsv, np.diag(factors), hsv), cv2.COLOR_HSV2RGB, image)
