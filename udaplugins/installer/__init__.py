"""Installing Detectron2. Imports neither Detectron2 nor PyTorch."""

from udaplugins.installer.install import install_detectron2
