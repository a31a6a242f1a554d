"""Every job that the scheduler starts and that the forecast counts."""

from servedby.audit.jobs.base import Job
from servedby.audit.jobs.context_check import ContextCheckJob
from servedby.audit.jobs.follow_up import FollowUpJob
from servedby.audit.jobs.round import RoundJob

JOBS: list[type[Job]] = [RoundJob, FollowUpJob, ContextCheckJob]
