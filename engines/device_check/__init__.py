"""`reprise device-check`: trains small random models on one device, and compares the results with transformers'.

It needs neither Ray nor a network. Each case has a process of its own, since a device's error spoils all later work.
"""
