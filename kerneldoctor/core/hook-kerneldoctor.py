"""The catalogue is data, which PyInstaller leaves out unless it is told."""

import os

_PACKAGE = os.path.dirname(os.path.dirname(__file__))

datas = [(os.path.join(_PACKAGE, "catalogue", "*.json"), "kerneldoctor/catalogue")]
module_collection_mode = {"kerneldoctor.probe.self_report": "pyz+py"}  # other interpreters are given its source
