{{- define "treecensus.databaseStartupScript" -}}
export PGDATA=/data/postgres
if [ ! -e "$PGDATA/PG_VERSION" ]; then
  initdb --username="$PGUSER" --pwfile=<(printenv PGPASSWORD) --auth=scram-sha-256 --encoding=UTF8
  echo "host all all all scram-sha-256" >> "$PGDATA/pg_hba.conf"
fi
# Kubernetes grants fsGroup write access at each mount, and PostgreSQL rejects that mode on PGDATA.
chmod 700 "$PGDATA"
exec postgres -c listen_addresses='*' -c unix_socket_directories=/tmp
{{- end }}
{{- if .Values.dev.database.enabled }}
{{- $secret := dict "PGHOST" "treecensus-database" "PGPORT" "5432" "PGUSER" "treecensus" "PGDATABASE" "postgres"
      "PGPASSWORD" (include "treecensus.getOrGenerateSecret" (list . "treecensus-database" "PGPASSWORD")) }}
{{- $command := list "bash" "-ec" (include "treecensus.databaseStartupScript" .) }}
{{- include "treecensus.devServer" (dict "root" . "name" "database" "values" .Values.dev.database "user" 999 "port" 5432 "secret" $secret "command" $command) }}
{{- end }}
