"""Hub kernels: trust, builds, reach and integrity."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kerneldoctor.explainer.case import Case, Clue, Weight, clue
from kerneldoctor.explainer.clues.gpus import OTHER_BACKEND
from kerneldoctor.explainer.search import Hit, within
from kerneldoctor.rules import advice

_REPO = r"[a-z0-9][\w.-]{0,60}/[\w.-]{1,80}"
ONLINE = "Go online, or check HF_ENDPOINT, HF_HUB_OFFLINE and the proxy; then `kerneldoctor install` keeps a copy."
OTHER_BUILD = "Use a newer version of the kernel, a torch that it has a build for, or a backend from a wheel."
_KERNEL_REQUEST = (
    r"packages/kernels/|kernels-community|/api/kernels/|/kernels/[\w.-]{1,60}/[\w.-]{1,80}/resolve|get_kernel|kernels--"
)


def _consent(case: Case, hit: Hit) -> tuple[str, str]:
    """The repository that a refusal names, and how to allow it."""
    for found in case.find(rf"kernel repository \x27({_REPO})\x27", rf"loads \x27({_REPO})\x27"):
        if abs(hit.at - found.at) < 200:
            return found.written(1), advice.own(case.env, "trust", found.written(1))
    return "the kernel", "Read the kernel's code, then run `kerneldoctor trust REPO`."


def _trust(case: Case) -> Iterator[Clue]:
    if hit := case.first("is not from a trusted publisher", "not published by a trusted kernel publisher"):
        repo, fix = _consent(case, hit)
        yield clue(
            hit, Weight.SURE, "hub-untrusted", f"{repo} is remote code from a publisher that is not trusted", fix
        )
    if hit := case.first("could not verify publisher trust status"):
        repo, fix = _consent(case, hit)
        decider = "whether that machine can open the publisher's page on the Hub"
        yield clue(
            hit, Weight.LIKELY, "hub-untrusted", f"the Hub did not vouch for the publisher of {repo}", fix, decider
        )
        yield clue(hit, Weight.POSSIBLE, "hub-unreachable", "the Hub could not be asked about the publisher", ONLINE)


def _builds(case: Case) -> Iterator[Clue]:
    for hit in case.find(
        "cannot find a build variant for this system",
        "does not have (?:one of build variants|build(?: variant)?:|(?:an )?applicable variant)",
        "does not have an applicable variant",
        "cannot install kernel from repo",
        "does not support the current device",
        "no lock found for build variant",
        r"does not match environment (?:torch|cuda|rocm) version",
        r"does not match system (?:cpu|os)",
    ):
        if "device" in hit[0] and "variant" not in hit.before(120):
            continue
        if "device" in hit[0]:
            message = f"the Hub kernel's build declares no code for {case.the_gpu}"
            yield clue(hit, Weight.SURE, "gpu-unsupported", message, OTHER_BACKEND)
            continue
        reasons = re.findall(r"(torch|cuda|rocm)version\(([\d.]{3,6})\)", hit.around(1500))
        has = ", ".join(dict.fromkeys(f"{name} {version}" for name, version in reasons[::2]))
        message = f"the Hub kernel has no build for {case.the_torch} on this system" + (
            f"; it has {has}" if has else ""
        )
        yield clue(hit, Weight.SURE, "hub-no-variant", message, OTHER_BUILD)
    for hit in case.find(r"version (\d{1,3}) not found, available versions", "no version of '~' satisfies requirement"):
        message = "the Hub repository does not have the version of the kernel that was asked for"
        yield clue(hit, Weight.SURE, "hub-no-variant", message, case.pip("install", "--upgrade", "diffusers"))
    for hit in case.find("does not define attribute path"):
        message = f"the Hub kernel no longer has {hit.word() or 'a function'}, which {case.named('diffusers')} looks up"
        yield clue(hit, Weight.SURE, "api-drift", message, case.pip("install", "--upgrade", "diffusers"))


def _reach(case: Case) -> Iterator[Clue]:
    for hit in case.find(
        "not (?:available )?in the local cache and hugging face hub is in offline mode",
        "the kernel must already be present in the local cache",
    ):
        yield clue(hit, Weight.SURE, "hub-unreachable", "the Hub is off, and this kernel is not in the cache", ONLINE)
    for hit in case.find(
        "offline mode is enabled",
        "offlinemodeisenabled",
        "localentrynotfounderror",
        "max retries exceeded",
        "connecterror",
        "connectionerror",
        "connecttimeout",
        "readtimeout",
        "hfhubhttperror",
        "repositorynotfounderror",
        "client error",
        "server error",
        r"http error (?:429|5\d\d)",
        "cannot find the appropriate snapshot",
        "check your (?:internet )?connection",
    ):
        if within(hit.around(120), "revision not found"):
            continue
        # A model that cannot be downloaded is none of our business.
        if within("".join(hit.frames()) + hit.around(400), _KERNEL_REQUEST) or (
            not hit.frames()
            and case.version("kernels")
            and within(hit.around(200), "/api/organizations/|offline mode")
            and "/resolve/" not in hit.around(400)
        ):
            yield clue(hit, Weight.LIKELY, "hub-unreachable", "the request to the Hub for a kernel failed", ONLINE)


def _integrity(case: Case) -> Iterator[Clue]:
    for hit in case.find(
        "but downloaded kernel has hash",
        "digest (?:mismatch|verification failed|does not match)",
        "not match (?:the|its) (?:metadata )?digest",
        "signature verification failed",
        "checksum verification failed",
        "consistency check failed",
    ):
        if within(hit.around(300), r"kernel|build/torch[\d-]"):
            fix = "Delete that kernel's folder from the Hub cache, and download it again."
            yield clue(hit, Weight.SURE, "hub-tampered", "the kernel's files are not those that were published", fix)


READERS = (_trust, _builds, _reach, _integrity)
