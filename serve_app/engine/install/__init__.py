"""Engines that Drover installs into DROVER_HOME: Debian's, conda-forge's and release archives."""
