"""One convolution on many devices. From the top down:

deferral.py     whether the call waits until XLA knows the shardings
partitioner.py  XLA says what they are, and takes one device's program
partition.py    which axes the devices divide, and the call that each makes
program.py      that call, with the steps and the collectives around it
windows.py      halos: the positions that a device needs, from those that hold them
grid.py         who holds which shard, and the collectives

An exported program cannot wait, and is cut into instances.py instead.
"""
