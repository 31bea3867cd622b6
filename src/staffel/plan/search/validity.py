# OLD API: use staffel.plan.search.layouts, and delete this file.
from staffel.plan.search.layouts import HYPOTHETICAL_SITE as HYPOTHETICAL_SITE
from staffel.plan.search.layouts import lacks_transformer_engine as lacks_transformer_engine
from staffel.plan.search.layouts import layout_faults as layout_faults
from staffel.plan.search.layouts import with_kernels as with_kernels
