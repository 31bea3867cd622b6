# OLD API: use staffel.plan.search.ranking, and delete this file.
from staffel.plan.search.ranking import remedies as remedies
