"""The doctor: health checks of a pool before it trains. It checks devices, versions, storage and collectives."""
