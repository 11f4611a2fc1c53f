"""The release. The build reads it from here, so a checkout that is not installed knows it too."""

VERSION = "0.4.0"
