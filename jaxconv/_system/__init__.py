"""What lies outside the program: settings, files, devices and cards."""
