//! What a host runs beside its enclaves. No enclave and no client trusts any of it.

pub mod collateral;
pub mod functions;
pub mod relay;
