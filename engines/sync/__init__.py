"""How weights travel from the trainer to a receiver. orchestrator/weight_sync.py decides when.

The weights are cut into buckets. Each trainer rank gathers some of them, all ranks at the same time
(trainers/worker/sender.py). A bucket crosses to one rank of each receiver, over a link (links.py) or through a file
(files.py). That rank broadcasts it to the receiver's other ranks, and the engine's own loader keeps what each needs
(receiver.py). plan.py says which rank does what.
"""
