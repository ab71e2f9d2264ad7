//! Pointing a person at the running server.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::process::Stdio;
use std::sync::Once;

use crate::lifecycle::helper_command;
use crate::setup::Lineup;

/// Shows a newcomer what to try, once.
pub fn greet(address: SocketAddr, lineup: &Lineup) {
    static GREETED: Once = Once::new();
    GREETED.call_once(|| {
        let url = local_url(address);
        let key =
            if lineup.settings.api_key.is_empty() { "" } else { r#" -H "Authorization: Bearer $STRATA_API_KEY""# };
        let model = if lineup.default.is_some() { "" } else { r#""model": "NAME", "# };
        let body = format!(r#"{{{model}"messages": [{{"role": "user", "content": "Hello!"}}]}}"#);
        tracing::info!("ready; open {url} in a browser, or try `strata chat`, or:");
        tracing::info!("curl {url}v1/chat/completions{key} -H 'Content-Type: application/json' -d '{body}'");
    });
}

/// The browser is no part of the daemon: no stop waits for it, and no Ctrl+C reaches it.
pub async fn open_browser(address: SocketAddr) {
    let program = std::env::var("BROWSER").ok().filter(|name| !name.is_empty()).unwrap_or("xdg-open".into());
    let mut browser = helper_command(&program);
    let url = local_url(address);
    browser.arg(&url).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    let problem = match browser.status().await {
        Ok(status) if status.success() => return,
        Ok(status) => status.to_string(),
        Err(error) => error.to_string(),
    };
    tracing::warn!("{program} could not open {url} ({problem}); BROWSER names another program");
}

fn local_url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { IpAddr::V4(Ipv4Addr::LOCALHOST) } else { Ipv6Addr::LOCALHOST.into() });
    }
    format!("http://{address}/")
}
