//! The handle's calls for users.

use tokio::sync::watch;

use super::Engine;
use crate::Stopped;
use crate::catalog::{CATALOG_LOG, UserChange, UserError};

impl Engine {
    /// Makes a change durably.
    pub async fn change_user(&self, name: String, change: UserChange) -> Result<Result<(), UserError>, Stopped> {
        let engine = self.clone();
        self.on(self.owner(CATALOG_LOG), move |shard| shard.change_user(engine, name, change)).await?
    }

    /// Is told of each change to the users, once the catalog shows it.
    pub fn watch_users(&self) -> watch::Receiver<()> {
        self.0.shared.users_changed.subscribe()
    }
}
