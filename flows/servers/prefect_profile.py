"""A Prefect profile for the local server, so that `prefect` works after `reprise up` with nothing exported."""

from pathlib import Path

from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    PREFECT_PROFILES_PATH,
    Profile,
    load_profiles,
    save_profiles,
    temporary_settings,
)

PROFILE = "reprise"
_PREFECTS_DEFAULT = "ephemeral"


def add_profile(file: Path, api_url: str, password: str) -> bool:
    """Tells whether it is the active one. It never displaces a profile that the user chose."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()
    file.chmod(0o600)
    with temporary_settings({PREFECT_PROFILES_PATH: file}):
        profiles = load_profiles(include_defaults=False)
        if PROFILE in profiles.names:
            profiles.remove_profile(PROFILE)
        settings = {PREFECT_API_URL: api_url, PREFECT_API_AUTH_STRING: password}
        profiles.add_profile(Profile(name=PROFILE, settings=settings, source=file))
        active = profiles.active_name or _PREFECTS_DEFAULT
        if active == _PREFECTS_DEFAULT and not (
            active in profiles.names and PREFECT_API_URL in profiles[active].settings
        ):
            profiles.set_active(PROFILE)
        save_profiles(profiles)
        return profiles.active_name == PROFILE


def remove_profile(file: Path, password: str) -> None:
    """Leaves the profile alone if another workspace has made it since."""
    if not (file.exists() and password in file.read_text()):
        return
    with temporary_settings({PREFECT_PROFILES_PATH: file}):
        profiles = load_profiles(include_defaults=False)
        if PROFILE in profiles.names:
            profiles.remove_profile(PROFILE)
        if profiles.active_name == PROFILE:
            profiles.set_active(_PREFECTS_DEFAULT, check=False)
        save_profiles(profiles)
