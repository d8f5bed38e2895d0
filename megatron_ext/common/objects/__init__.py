"""Objects in S3, Google Cloud Storage and Azure Blob Storage, by their URLs. No torch import.

Every call may be made from any thread and after a fork, and waits out an outage. It fails with an `OSError` whose
`filename` is the URL, or with an `InputError` if the URL, the environment or the installation is at fault.
"""

from megatron_ext.common.objects.failures import Changed, StoreError
from megatron_ext.common.objects.operations import Listing, Stored, delete, find, head, listing, put, read
from megatron_ext.common.objects.path import ObjectPath, remembering
from megatron_ext.common.objects.streams import Writer, copy, open_reader
from megatron_ext.common.objects.urls import is_object_url, url_problem

__all__ = [
    "Changed",
    "Listing",
    "ObjectPath",
    "StoreError",
    "Stored",
    "Writer",
    "copy",
    "delete",
    "find",
    "head",
    "is_object_url",
    "listing",
    "open_reader",
    "put",
    "read",
    "remembering",
    "url_problem",
]
