import numpy as np
import scipy.sparse

from support.records import Record

DENSE = np.array([[0, 2, 0], [0, 0, 0], [-1, 0, 3], [0, 5, 0]], "f4")
SPARSE = scipy.sparse.csr_array(DENSE)

RECORDS = [
    Record(
        "sparse_product",
        lambda xp, x, y: (SPARSE @ x, y @ SPARSE),
        [[(3,), (2, 4)], [(2, 3, 40), (4,)], [(3, 0), (0, 2, 4)]],
        reference=lambda x, y: (DENSE @ x, y @ DENSE),
    )
]
