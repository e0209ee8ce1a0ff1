import torch

from hf_gptq_qat.model.spill import SPARES, Pool


def test_a_pool_reuses_a_buffer_only_once_nothing_reads_it():
    pool, first, second, third = Pool(), *(torch.full((100,), float(value)) for value in range(3))
    pool.store([first])
    address, view = first.data_ptr(), first[3:]
    del first
    pool.store([second])
    assert view.eq(0).all() and second.eq(1).all()
    del view
    pool.store([third])
    assert third.data_ptr() == address and third.eq(2).all()


def test_a_pool_does_not_keep_every_size_that_it_has_seen():
    pool = Pool()
    for size in range(1, 20):
        pool.store([torch.zeros(size)])
    assert len(pool.buffers) == SPARES + 1
