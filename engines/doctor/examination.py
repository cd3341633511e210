# ruff: noqa
from reprise.engines.doctor.client import REPORT, model_on_disk, run_doctor as examine
from reprise.engines.doctor import client


def doctor_job(recipe, devices, model, attempt):
    return client.doctor_job(recipe, devices, model, attempt, None)
