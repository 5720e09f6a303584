"""One convolution on many devices. From the top down:

partitioner.py  XLA says how the tensors are sharded, and takes one device's program
partition.py    which axes the devices divide, and the call that each makes
program.py      that call, with the steps and the collectives around it
windows.py      halos: the positions that a device needs, from those that hold them
grid.py         who holds which shard, and the collectives

An exported program cannot ask the partitioner, and is cut into instances.py instead.
"""
