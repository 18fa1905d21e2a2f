//! The values of `env`.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Name;
use crate::read::{Field, Read};

/// Text, which templates fill, or the name of one of the tenant's secrets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub enum EnvValue {
    Text(String),
    Secret { secret: Name },
}

impl EnvValue {
    pub fn text(&self) -> Option<&String> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn secret(&self) -> Option<&Name> {
        if let Self::Secret { secret } = self { Some(secret) } else { None }
    }
}

impl Read for EnvValue {
    fn read(field: &Field) -> Option<Self> {
        if !field.is_map_with("secret") {
            return String::read(field).map(Self::Text);
        }
        let mut fields = field.fields()?;
        let secret = fields.required("secret", "db");
        fields.finish(&[]);
        Some(Self::Secret { secret: secret? })
    }
}
