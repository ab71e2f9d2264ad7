//! Orders to read the settings or the cache again. They are checked one at a time, and nothing changes unless one is good.

use std::collections::VecDeque;
use std::net::SocketAddr;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::oneshot;

use super::handle::Pending;
use crate::error::ApiError;
use crate::setup::Lineup;

pub enum Change {
    Reload { switch: Option<String> },
    Rescan,
}

pub struct Order {
    pub change: Change,
    pub force: bool,
    /// Gets the answers that the models still owe.
    pub reply: oneshot::Sender<Result<Vec<Pending>, ApiError>>,
}

#[derive(Default)]
pub struct Reloads {
    pub orders: VecDeque<Order>,
    /// Of the first order. Dropping it calls it off.
    check: Option<BoxFuture<'static, Result<Lineup, String>>>,
}

impl Reloads {
    pub fn is_reloading(&self) -> bool {
        self.orders.iter().any(|order| matches!(order.change, Change::Reload { .. }))
    }

    /// The first order, with what it makes of the lineup. Nothing is lost if this is dropped before it resolves.
    pub async fn next(&mut self, lineup: &Lineup, address: SocketAddr) -> (Order, Result<Lineup, String>) {
        let Some(order) = self.orders.front() else { return std::future::pending().await };
        let check = self.check.get_or_insert_with(|| match &order.change {
            Change::Reload { switch } => lineup.clone().reread(switch.clone(), address).boxed(),
            Change::Rescan => lineup.clone().rescan().boxed(),
        });
        let checked = check.await;
        self.check = None;
        (self.orders.pop_front().expect("it was checked"), checked)
    }
}
